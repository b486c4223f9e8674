"""The commands. Each calls the function of its name in `api`, and shows the result."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from onnxcc import api
from onnxcc.base.option_syntax import split_entries, syntax_error
from onnxcc.base.options import Options
from onnxcc.cli import display
from onnxcc.tools.quantize.recipe import Recipe

app = App(
    name="onnxcc",
    help="""Compile ONNX models to fast C, for every input size at once.

    $ onnxcc inspect model.onnx
    $ onnxcc run model.onnx photo.jpg -o result.npz""",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

Model = Annotated[str, Parameter(help="An .onnx file, or hf://OWNER/REPO/FILE.")]
Data = Annotated[
    str,
    Parameter(
        help="A .npz, .npy or .pb file, an image, NAME=FILE, or a folder of these. "
        "With none, inputs are seeded random values."
    ),
]
Settings = Annotated[Options, Parameter(name="*", group="Model and build options")]
_DEFAULTS, _RECIPE = Options(), Recipe()


@app.command(sort_key=1)
def inspect(
    model: Model,
    /,
    *data: Annotated[str, Parameter(help="Inputs, as for run, whose sizes the figures are for.")],
    json: Annotated[bool, Parameter(help="Print everything as JSON.")] = False,
    html: Annotated[Path | None, Parameter(help="Write a page: graph, schedule and arena.")] = None,
    mermaid: Annotated[Path | None, Parameter(help="Write the graph as a flowchart.")] = None,
    time: Annotated[bool, Parameter(help="Run the model, and give each step's time.")] = False,
    why: Annotated[tuple[str, ...], Parameter(help="Explain this tensor's sizes.")] = (),
    tensors: Annotated[bool, Parameter(help="List every tensor's type and shape.")] = False,
    schedule: Annotated[bool, Parameter(help="List the steps of a run.")] = False,
    code_size: Annotated[bool, Parameter(help="Compile the C, and give its size.")] = False,
    shapes_only: Annotated[bool, Parameter(help="Only infer shapes. This is quicker.")] = False,
    options: Settings = _DEFAULTS,
) -> None:
    """Show a model's shapes, requirements, coverage, work, schedule and memory.

    $ onnxcc inspect model.onnx --input_shape "[1,3,320,320]" --html report.html
    """
    quick = shapes_only or (bool(why) and not (json or html or time or code_size))
    report = api.inspect(
        model,
        *data,
        html=html,
        mermaid=mermaid,
        time=time,
        shapes_only=quick,
        code_size=code_size,
        **vars(options),
    )
    reasons = {name: report.why(name) for name in why}
    if json:
        display.json(report.as_json() | ({"why": reasons} if why else {}))
    elif why:
        display.lines("\n\n".join(reasons.values()))
    else:
        display.report(report, tensors, schedule)


@app.command(sort_key=2)
def run(
    model: Model,
    /,
    *data: Data,
    out: Annotated[Path | None, Parameter(alias="-o", help="Save the results as .npz.")] = None,
    dump: Annotated[
        tuple[str, ...], Parameter(help="Add an inner tensor to the results. * matches any text.")
    ] = (),
    state: Annotated[
        str, Parameter(help="Feed outputs to the next sample's inputs: INPUT=OUTPUT,...")
    ] = "",
    options: Settings = _DEFAULTS,
) -> None:
    """Compile a model and run it.

    $ onnxcc run model.onnx photo.jpg -o result.npz
    """
    entries = split_entries("--state", state) if state else []
    links = dict(entry.partition("=")[::2] for entry in entries)
    if "" in links.values():
        raise syntax_error("--state", state, "Write INPUT=OUTPUT,...")
    results = api.run_each(model, *data, out=out, dump=dump, state=links, **vars(options))
    for number, outputs in enumerate(results):
        display.arrays(outputs, number)


@app.command(sort_key=3)
def verify(
    model: Model,
    /,
    *data: Data,
    tolerance: Annotated[
        float, Parameter(help="The error allowed, relative to a tensor's scale.", show_default=True)
    ] = api.TOLERANCE,
    exported: Annotated[
        bool, Parameter(help="Check the exported C project, built by make with $CC.")
    ] = False,
    runner: Annotated[str | None, Parameter(help="An emulator for it: qemu-aarch64.")] = None,
    options: Settings = _DEFAULTS,
) -> int:
    """Compare the results with onnxruntime's, and name the first tensor that differs.

    $ onnxcc verify model.onnx samples/
    """
    result = api.verify(
        model, *data, tolerance=tolerance, exported=exported, runner=runner, **vars(options)
    )
    display.verification(result)
    return 0 if result else 1


@app.command(sort_key=4)
def bench(
    model: Model,
    /,
    *data: Data,
    layers: Annotated[bool, Parameter(help="Time each layer, against the core's peak.")] = False,
    against: Annotated[
        tuple[Literal["onnxruntime", "openvino", "litert", "mnn", "ncnn"], ...],
        Parameter(consume_multiple=True, help="Time these engines too."),
    ] = (),
    seconds: Annotated[
        float, Parameter(help="How long to time each engine.", show_default=True)
    ] = api.SECONDS,
    options: Settings = _DEFAULTS,
) -> None:
    """Time a model, by layer and beside other engines.

    $ onnxcc bench model.onnx --threads 1 --layers --against onnxruntime openvino
    """
    display.benchmark(
        api.bench(model, *data, layers=layers, against=against, seconds=seconds, **vars(options))
    )


@app.command(sort_key=5)
def simplify(
    model: Model,
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o", help="The .onnx file to write.")],
    avoid: Annotated[
        tuple[str, ...], Parameter(help="Write these operators with others: Expand,HardSwish.")
    ] = (),
    options: Settings = _DEFAULTS,
) -> None:
    """Write a smaller, equivalent, valid ONNX file, in which dynamic sizes stay dynamic.

    $ onnxcc simplify model.onnx -o simple.onnx --avoid Expand
    """
    display.simplification(api.simplify(model, out, avoid=avoid, **vars(options)), out)


@app.command(sort_key=6)
def quantize(
    model: Model,
    /,
    *data: Annotated[str, Parameter(help="Inputs, as for run, to calibrate on.")],
    out: Annotated[Path, Parameter(alias="-o", help="The .onnx file to write.")],
    validation: Annotated[
        tuple[str, ...], Parameter(help="Judge accuracy on this data, not on a fifth of DATA.")
    ] = (),
    layers: Annotated[bool, Parameter(help="List every layer with its sensitivity.")] = False,
    recipe: Annotated[Recipe, Parameter(name="*", group="Quantizing options")] = _RECIPE,
    options: Settings = _DEFAULTS,
) -> None:
    """Calibrate a model on data, and write it as a standard int8 QDQ model.

    $ onnxcc quantize model.onnx photos/ -o int8.onnx
    """
    chosen = vars(recipe) | vars(options)
    display.quantization(api.quantize(model, out, *data, validation=validation, **chosen), layers)


@app.command(sort_key=7)
def export(
    model: Model,
    /,
    *data: Annotated[str, Parameter(help="Inputs, as for run, for the test vector or the check.")],
    out: Annotated[
        Path, Parameter(alias="-o", help="The project's folder, or a .tflite or .xml file.")
    ],
    format: Annotated[
        Literal["c", "litert", "armnn", "openvino"] | None,
        Parameter(help="What to write. The default is c, unless --out ends in .tflite or .xml."),
    ] = None,
    name: Annotated[str | None, Parameter(help="What its files and C names start with.")] = None,
    check: Annotated[
        bool,
        Parameter(
            negative="--no-check", help="Whether to carry a test vector, or to try the file."
        ),
    ] = True,
    library: Annotated[bool, Parameter(help="Build libNAME.a for the target too.")] = False,
    compact_weights: Annotated[
        bool, Parameter(help="Ship the weights at the model's size, and pack them at start-up.")
    ] = False,
    c_array: Annotated[
        bool, Parameter(help="Write the weights as a C array, for toolchains without .incbin.")
    ] = False,
    tolerance: Annotated[
        float | None, Parameter(help="The error allowed in LiteRT's or OpenVINO's results.")
    ] = None,
    options: Settings = _DEFAULTS,
) -> None:
    """Write a standalone C project, or a file for LiteRT, Arm NN or OpenVINO.

    $ onnxcc export model.onnx -o detector --target aarch64-linux
    """
    from onnxcc.tools.export import Project

    written = api.export(
        model,
        out,
        *data,
        format=format,
        name=name,
        check=check,
        library=library,
        compact_weights=compact_weights,
        c_array=c_array,
        tolerance=tolerance,
        **vars(options),
    )
    if isinstance(written, Project):
        display.project(written)
    else:
        display.conversion(written)


@app.command(sort_key=8)
def ops(
    *,
    plugin: Annotated[tuple[str, ...], Parameter(help="Add this file's custom operators.")] = (),
) -> None:
    """List the operators that compile, with the opsets in which each appeared or changed.

    $ onnxcc ops | grep Resize
    """
    display.operators(api.operators(plugin))
