import runpy
from pathlib import Path

GENERATOR = Path(__file__).parents[2] / "docs" / "generate_operators.py"


def test_the_operator_page_is_current():
    generator = runpy.run_path(str(GENERATOR))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page == generator["render"](), "run python docs/generate_operators.py"
