# `make` exports the filter, links it and runs it. PYTHON must have torch_ext.
PYTHON ?= ../../.venv/bin/python
BUILD ?= build

run: $(BUILD)/track
	$<

$(BUILD)/kalman.o: export.py
	$(PYTHON) export.py $(BUILD)

$(BUILD)/track: main.c $(BUILD)/kalman.o
	$(CC) -O2 -Wall -I$(BUILD) $^ -lm -o $@

.PHONY: run
