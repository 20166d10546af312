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
maximum_signature_line_length = 100

html_theme = "furo"
html_title = "rmacore"
html_show_copyright = False

# Users never call these classes, so their constructors' arguments are not shown.
_MADE_BY_CALLS = ("Datatype", "Flag", "Layout", "Region", "Schedule", "Stream", "Team", "Window")


def _hide_constructor(app, kind, name, value, options, signature, returns):
    return ("", None) if signature and name.endswith(_MADE_BY_CALLS) else None


def setup(app):
    app.connect("autodoc-process-signature", _hide_constructor)
