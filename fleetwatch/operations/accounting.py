"""What shipped tickets cost."""
