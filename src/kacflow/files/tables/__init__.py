"""Tables of numbers in text files and workbooks."""
