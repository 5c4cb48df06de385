"""The commands that use a run: `ismt predict`, `labels`, `export` and `report`."""

import argparse
from pathlib import Path
from typing import Any

MODEL_HELP = "a run's folder, or a model file"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("predict", help="detect objects in images")
    parser.set_defaults(handler=predict)
    parser.add_argument("run", type=Path, metavar="RUN", help=MODEL_HELP)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="images, and folders of them")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: ./predictions, numbered if it is taken")
    parser.add_argument(
        "--threshold", type=float, metavar="T", help="the least score, 0 to 1; default: the best on the test images"
    )
    parser.add_argument("--no-pictures", action="store_true", help="write only the COCO JSON")
    parser.add_argument("--device", default="auto", metavar="D", help="cpu, cuda or cuda:N; default: CUDA if present")
    parser.add_argument("--fp32", action="store_true", help="turn mixed precision off: slower, and as in an export")

    parser = commands.add_parser("labels", help="write a run's pseudo labels, to correct in a labelling tool")
    parser.set_defaults(handler=labels)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--output", type=Path, required=True, metavar="PATH", help="a .json file; for YOLO, a folder")
    parser.add_argument("--format", choices=("coco", "yolo"), default="coco", help="default: coco")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier labels, and any corrections in them")

    parser = commands.add_parser("export", help="write the model for plain Detectron2, or as ONNX")
    parser.set_defaults(handler=export)
    parser.add_argument("run", type=Path, metavar="RUN", help=MODEL_HELP)
    parser.add_argument("--format", choices=("detectron2", "onnx"), help="default: detectron2, or as --output ends")
    parser.add_argument("--output", type=Path, metavar="PATH", help="a folder, or a .onnx file; default: RUN/export")

    parser = commands.add_parser("report", help="write one page on one or several runs")
    parser.set_defaults(handler=report)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    result = parser.add_mutually_exclusive_group()
    result.add_argument(
        "--output", type=Path, metavar="FILE", help="default: RUN/report.html, or ./report.html for several"
    )
    result.add_argument("--table", action="store_true", help="print mean ± deviation over folds instead")


def predict(args: argparse.Namespace) -> None:
    from ismt.deploy.predict import predict

    print(predict(args.run, args.inputs, args.output, args.threshold, not args.no_pictures, args.device, args.fp32))


def labels(args: argparse.Namespace) -> None:
    from ismt.deploy.labels import export_labels

    print(export_labels(args.run, args.output, yolo=args.format == "yolo", overwrite=args.overwrite))


def export(args: argparse.Namespace) -> None:
    from ismt.deploy.export import export_detectron2, export_onnx

    onnx = args.format == "onnx" if args.format else str(args.output).lower().endswith(".onnx")
    print((export_onnx if onnx else export_detectron2)(args.run, args.output))


def report(args: argparse.Namespace) -> None:
    if args.table:
        from ismt.report.table import results_table

        print(results_table(args.runs))
        return
    from ismt.report.page import write_report

    output = args.output or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    write_report(args.runs, output)
    print(f"Wrote {output}")
