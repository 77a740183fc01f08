"""Simulators' and labs' layouts that are little more than a mapping."""
