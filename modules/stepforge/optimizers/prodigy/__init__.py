"""The Prodigy family, which estimates its own step size."""
