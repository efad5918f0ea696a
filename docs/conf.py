"""The site's settings. `make docs` builds it."""

import qpool

project = "qpool"
release = qpool.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_click",
]
templates_path = exclude_patterns = ["_templates"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
smartquotes = False  # they would turn the -- of a flag into a dash

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types
autosummary_ignore_module_all = False
napoleon_custom_sections = [("Attributes", "params_style")]  # which reads "low, high : float"
napoleon_use_rtype = False
