"""Forward and backward passes. Only `fedmia.training` imports them."""
