"""Other libraries' interfaces, written once over our ops."""
