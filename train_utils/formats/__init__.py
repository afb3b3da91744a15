"""Other tools' names and file layouts."""
