"""The Headrace server. It never imports torch."""
