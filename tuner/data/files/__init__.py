"""Stream the records of data files, as people really save them."""
