"""Reading and writing tables in the usual file formats."""
