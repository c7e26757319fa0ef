"""From text to a `Problem`: expressions, the domain, random families and equation forms.

`language` parses expressions. Each table of a problem file has a module that reads it, and
`problem` assembles them. `forms` analyses a finished `Problem`, and nothing else here imports it.
"""
