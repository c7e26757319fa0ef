"""Network architectures, one a file. They know bases, not equations."""
