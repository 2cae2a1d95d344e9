"""The Distiller, with its taps, terms and schedules."""
