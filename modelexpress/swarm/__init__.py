"""Who pulls which piece from whom. No I/O."""
