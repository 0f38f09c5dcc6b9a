"""What a launcher's settings mean for the shards of a model. Imports no engine."""
