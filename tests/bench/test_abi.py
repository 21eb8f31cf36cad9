import re
import subprocess
from ctypes import sizeof

import pytest

from tests.bench import abi
from tests.paths import ROOT


def test_the_mirror_matches_the_headers():
    facts = [
        f"{name} == {value}" for name, value in vars(abi).items() if name.isupper() and type(value) is int
    ]
    for mirror in abi.Struct.__subclasses__():
        struct = "struct" + re.sub("[A-Z]", r"_\g<0>", mirror.__name__).lower().replace("_", " ", 1)
        facts.append(f"sizeof({struct}) == {sizeof(mirror)}")
        for name, c_type in mirror._fields_:
            facts.append(f"offsetof({struct}, {name}) == {getattr(mirror, name).offset}")
            facts.append(f"sizeof((({struct} *)0)->{name}) == {sizeof(c_type)}")
    source = '#include "kernels/training/nsa_module.h"\n' + "".join(
        f'_Static_assert({f}, "{f}");\n' for f in facts
    )
    command = ["cc", "-fsyntax-only", f"-I{ROOT}", "-xc", "-"]
    compiler = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def test_a_misspelt_field_is_refused():
    with pytest.raises(AttributeError):
        abi.Weights(rows=1)
