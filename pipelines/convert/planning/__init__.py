"""What keeps the plan for a huge source small, or spares it."""
