"""The plain forms and the fast ones. A swap lasts for the process, so both are noted on import."""

import pytest

from minilora import fast
from minilora.core import batch, kernels, loss, quant

BEFORE = {module: dict(vars(module)) for module in (batch, kernels, loss, quant)}
fast.swap_in()
PLAIN = {
    (module, name): form
    for module, names in BEFORE.items()
    for name, form in names.items()
    if getattr(module, name) is not form
}
assert PLAIN, "a test module built a model as it was imported, so the plain forms are lost"


def use_plain_forms(monkeypatch):
    monkeypatch.setattr(fast, "swap_in", lambda: None)
    for (module, name), form in PLAIN.items():
        monkeypatch.setattr(module, name, form)


@pytest.fixture(params=["plain", "fast"])
def either_form(request, monkeypatch):
    """The test runs twice: without fast/, and with it."""
    if request.param == "plain":
        use_plain_forms(monkeypatch)
    return request.param
