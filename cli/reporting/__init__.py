"""The page that `distrl report` writes. Its script and style are in assets/."""
