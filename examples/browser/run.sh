#!/bin/sh
# Headless Chromium photographs a page that its own sandbox serves. Usage: run.sh [DIRECTORY]
set -eu
keiki template build site --file "$(dirname "$0")/keiki.toml"
# Chromium gives up on a child that is slow to start, as all are in the emulated host. The options
# after the first line give its children time, and leave out those that a screenshot does not need.
keiki run --template site --output "${1:-screenshots}" -- \
    chromium --headless --window-size=640,400 --screenshot=page.png --dump-dom \
    --no-zygote --ipc-connection-timeout=900 --disable-hang-monitor --disable-breakpad \
    --disable-extensions --disable-component-extensions-with-background-pages \
    --disable-background-networking --disable-component-update --disable-sync --disable-software-rasterizer \
    --disable-features=OptimizationGuideOnDeviceModel,OnDeviceModelPerformanceParams,SpareRendererForSitePerProcess,WebUIOmniboxPopup,PreloadTopChromeWebUI \
    http://localhost:8000/
