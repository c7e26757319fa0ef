"""What the methods that integrate by parts share."""
