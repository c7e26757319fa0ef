"""Arrays and folders on disk. Nothing here knows of PDEs."""
