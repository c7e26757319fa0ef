"""Time integrators on Fourier modes."""
