"""Work that runs once, though every host starts it."""
