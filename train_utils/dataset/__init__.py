"""Finding a user's images and captions, in any layout, and checking them."""
