"""From text to a `Problem`: expressions, the domain, random families and equation forms."""
