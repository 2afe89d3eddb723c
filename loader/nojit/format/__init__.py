"""The bundle format: the dataclasses that `index.json` holds, and the code that reads and checks them."""
