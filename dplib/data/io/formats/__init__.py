"""A module for each format of table. `dplib.data.io.reader.FORMATS` lists them."""
