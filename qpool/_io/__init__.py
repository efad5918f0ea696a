"""Reading and writing users' files, for the tools and the command line."""
