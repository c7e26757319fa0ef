"""What the neural methods that integrate by parts share: losses, quadrature and a trainer."""
