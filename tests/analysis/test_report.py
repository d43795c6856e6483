"""`offramp check`, and the report as data, text, picture and page."""

import html
import json
import os
import re
import shutil
import subprocess
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.analysis.report import Fidelity, LayerError, OutputFidelity, build_report, write_report
from offramp.ir import builder as b
from support.graphs import conv, module_of, tensor
from support.onnx_models import Net
from support.partitions import named, partitioned
from support.small_models import command
from support.tools import require

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = [
    '</script><img src=x onerror="document.title=1">',
    'a"b\\N\\',
    "{{data}} &amp; <!--",
    "层\x00\n\x1b[31m",
    "x" * 5000,
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two heavy convolutions around an Erf, and a light one after a Sin."""
    net = Net()
    x = net.Relu(net.Conv(net.input("x", (1, 32, 40, 40)), net.weights(32, 32, 3, 3), name="first"), name="relu")
    x = net.Conv(net.Erf(x, name="erf"), net.weights(32, 32, 3, 3), name="second")
    x = net.Conv(net.Round(net.GlobalAveragePool(x, name="pool"), name="round"), net.weights(4, 32, 1, 1), name="light")
    return net.save(tmp_path_factory.mktemp("report") / "model.onnx", x)


def test_check_gives_each_layer_s_device_and_what_its_fallback_costs(model):
    report = offramp.check(model)
    layers = {layer.name: layer for layer in report.layers}
    places = {name: layer.subgraph or layer.rule for name, layer in layers.items()}
    assert places == {
        "first": "tidl_0",
        "erf": "operator",
        "second": "tidl_1",
        "pool": "tidl_1",
        "round": "operator",
        "light": "cost",
    }
    assert (layers["first"].fused, layers["first"].shape) == (("relu",), (1, 32, 38, 38))
    assert "1296" in layers["pool"].rewritten
    assert layers["erf"].estimated_fallback_ms > 0.54 > layers["round"].estimated_fallback_ms
    assert (report.total_macs, report.offloaded_macs) == ((38**2 + 36**2) * 9216 + 128, (38**2 + 36**2) * 9216)
    assert report.estimated_ms == pytest.approx(
        sum(one.estimated_ms for one in report.layers) + report.estimated_handover_ms
    )
    assert report.estimated_weight_bytes == 2 * 9216 + 4 * (128 + 32 + 32 + 4)
    assert report.estimated_activation_bytes == 2 * 4 * 32 * 38**2
    assert report.estimated_cpu_only_ms == offramp.check(model, offload=False).estimated_ms


def test_the_best_advice_gains_what_it_says(model):
    report = offramp.check(model, deny=["pool"])
    assert report.advice[0].layers == ("erf",)
    (denial,) = (advice for advice in report.advice if "deny list" in advice.change)
    assert denial.estimated_gain_ms == pytest.approx(report.estimated_ms - offramp.check(model).estimated_ms, abs=0.02)
    assert 'policy "latency"' in " ".join(one.change for one in offramp.check(model, policy="coverage").advice)


def test_a_compile_reports_the_same_estimates_as_a_check(model, tmp_path):
    samples = [{"x": np.random.default_rng(0).standard_normal((1, 32, 40, 40), np.float32)}]
    checked, compiled = offramp.check(model), offramp.compile(model, tmp_path, calibration=samples, effort="minmax")
    assert json.loads((tmp_path / "tempDir" / "report.json").read_text()) == compiled.to_dict()
    assert (compiled["estimated_ms"], compiled.subgraphs) == (checked.estimated_ms, checked.subgraphs)
    assert f"estimated {checked.estimated_ms:.2f} ms" in (tmp_path / "tempDir" / "relay.gv.svg").read_text()
    assert f"Estimated latency  {checked.estimated_ms:.2f} ms" in str(compiled)
    assert 20 < compiled.layers[0].sqnr_db < 60
    mixed = offramp.compile(model, tmp_path, calibration=samples, effort="minmax", widen=["first"])
    assert [layer.bits for layer in mixed.layers[:3]] == [16, 32, 8]
    assert mixed.layers[0].estimated_ms > compiled.layers[0].estimated_ms
    assert mixed.estimated_ms > compiled.estimated_ms


def test_the_command(model):
    table = command("check", model, "--soc", "am62a", "--deny", "Soft").output
    assert re.search(r"erf +Erf +CPU +\[operator\] the accelerator has no erf layer", table)
    assert "'Soft' matches no" in table
    assert json.loads(command("check", model, "--json").stdout) == offramp.check(model).to_dict()
    refused = command("check", model, "--json", "--require-offload", status=1)
    assert json.loads(refused.stdout)["total_macs"]
    assert "the first is erf (Erf)" in refused.stderr


def test_require_offload_passes_when_only_data_moves_on_the_cpu():
    x = tensor(1, 8, 8, 4)
    module = module_of(x, b.slice_axis(conv(x), 1, None, None, -1))
    assert [layer.device for layer in offramp.check(module, policy="coverage", require_offload=True).layers] == [
        "accelerator",
        "cpu",
    ]
    with pytest.raises(offramp.OfframpError, match="would lose"):
        offramp.check(module, require_offload=True)
    with pytest.raises(offramp.OfframpError, match="no option 'effort'"):
        offramp.check(module, effort="full")


def test_check_says_when_it_assumes_calibration_data():
    codes = ir.Quant.of("int8", 0.1)
    x = tensor(1, 8, 8, 4, quant=codes)
    weights = ir.constant(np.ones((4, 1, 1, 4)), quant=codes)
    module = module_of(x, b.convert(b.conv2d(x, weights, None, ir.Window((1, 1))), codes))
    assert not offramp.check(module, policy="coverage", require_offload=True).notices
    assert "assumes calibration data" in offramp.check(module, soc="tda4vm", policy="coverage").notices[0]


def long_report(count, reach=2):
    """A chain with skip connections, broken by a few CPU layers, whose first names are awkward."""
    values = [tensor(1, 16, 16, 8)]
    for index in range(count):
        with named(name := AWKWARD[index] if index < len(AWKWARD) else f"layer{index}", name[:50]):
            y = b.elementwise("round", values[-1]) if index % (count // 4) == 1 else values[-1] * values[-reach:][0]
        values.append(ir.set_label(y, name))
    errors = [LayerError(f"layer{index}", 60 - index / 25, np.inf if index % 2 else 50.0) for index in range(count)]
    fidelity = Fidelity(AWKWARD[0], (OutputFidelity(AWKWARD[0], np.nan),), (AWKWARD[0],))
    parts = partitioned(module_of(values[0], values[-1]))
    return build_report(parts, model=AWKWARD[0], fidelity=fidelity, layer_errors=errors)


def test_the_picture_has_a_cluster_per_subgraph_and_takes_any_name(tmp_path, capfd):
    report = long_report(20)
    write_report(report, tmp_path)
    picture = ElementTree.parse(tmp_path / "relay.gv.svg")
    clusters, boxes = (picture.findall(f"{SVG}g[@class='{kind}']") for kind in ("cluster", "node"))
    assert (len(clusters), len(boxes)) == (len(report.subgraphs), 22) == (5, 22)
    assert [box.findtext(f"{SVG}text") for box in boxes[1:4]] == [*AWKWARD[1:3], "层???[31m"]

    def corners(group):
        x, y, width, height = (float(group.find(f"{SVG}rect").get(key)) for key in ("x", "y", "width", "height"))
        return np.array([-x, -y, x + width, y + height])

    for layer, box in zip(report.layers, boxes, strict=False):
        around = [one.findtext(f"{SVG}title") for one in clusters if (corners(box) <= corners(one)).all()]
        assert around == [f"cluster_{layer.subgraph}"] * bool(layer.subgraph)
    assert capfd.readouterr() == ("", "")


def test_a_huge_tangled_picture_is_bounded(tmp_path):
    report, started = long_report(3000, reach=15), time.process_time()
    write_report(report, tmp_path)
    assert time.process_time() - started < 10
    assert (tmp_path / "relay.gv.svg").read_text().count('class="node"') < 600


def test_a_model_with_no_layers_has_a_report(tmp_path):
    x = tensor(3)
    report = offramp.check(module_of(x, x))
    write_report(report, tmp_path)
    assert (report.estimated_ms, report.layers) == (0, ())
    assert "nothing" in str(report)


# Uses the page as a person would, and leaves what it saw in the title.
PROBE = """<script>
const rows = () => [...document.querySelectorAll("#layers tbody tr")].filter((row) => !row.hidden);
const seen = { rows: rows().length, first: rows()[0].cells[1].textContent, images: document.images.length };
seen.bars = document.querySelectorAll("#time-chart .slot, #error-chart .slot, #live-chart .slot").length;
[...document.querySelectorAll("#layers th")].find((th) => th.textContent === "Signal to error").click();
seen.cleanest = rows()[0].cells[1].textContent;
Object.assign(document.getElementById("filter"), { value: "LAYER777" }).dispatchEvent(new Event("input"));
rows()[0].click();
const [details, box] = ["#details b", ".node.picked"].map((selector) => document.querySelector(selector));
seen.picked = [rows().length, details.textContent, box !== null];
seen.scrolled = document.getElementById("picture").scrollTop > 0;
document.title = JSON.stringify(seen);
</script>"""


def test_the_page_works_in_a_browser_at_a_thousand_layers(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    require(browser, "Chromium")
    write_report(long_report(1000), tmp_path)
    page = tmp_path / "report.html"
    page.write_text(page.read_text().replace("</body>", PROBE + "</body>"))
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]
    run = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(run, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1])) == {
        "rows": 1000,
        "first": AWKWARD[0],
        "images": 0,
        "bars": 3000,
        "cleanest": "layer5",
        "picked": [1, "layer777", True],
        "scrolled": True,
    }
