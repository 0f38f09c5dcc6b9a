"""The package's version. The build reads it from here."""

VERSION = "1.0.0"
