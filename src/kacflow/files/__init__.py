"""Reading and writing arrays, tables and meshes. Nothing here knows of PDEs.

`formats` lists the formats, and opens a file as `Columns`. Then `naming` gives its arrays the
problem's names, `units` converts them, and `axes` puts their axes in order.
"""
