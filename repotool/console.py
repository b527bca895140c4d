"""Where commands print: results to stdout, progress to stderr.

Markup is off, since names of models and tensors may hold brackets. Style with `rich.text.Text`.
"""

from rich.console import Console

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
