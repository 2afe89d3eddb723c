"""Turn manifests into plans and cubins."""
