"""What any program needs: files, progress, and values and names as people type them."""
