"""Sphinx settings. Build with `nox -s docs`, which makes warnings errors and needs no network."""

from importlib import metadata

project = "rmacore"
release = version = metadata.version("rmacore")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True

html_theme = "furo"
html_title = "rmacore"
html_show_copyright = False
