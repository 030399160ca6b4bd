#!/bin/sh
# A CSV file and an Excel workbook in, a chart out. Usage: run.sh [DIRECTORY for the chart]
set -eu
here=$(dirname "$0")
keiki run --workspace "$here" --file "$here/chart.py" --artifacts "${1:-charts}"
