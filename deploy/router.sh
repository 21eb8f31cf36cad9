#!/bin/sh
# router.sh --worker-urls URL... [flags]: runs vllm-router (`pip install vllm-router`) in front of several skimd.
# Requests that begin alike go to the same one, and those that a draining one refuses are tried on another.
exec vllm-router --policy cache_aware --worker-startup-check-interval 1 \
    --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 \
    --cb-failure-threshold 2 --cb-timeout-duration-secs 5 --retry-max-retries 8 "$@"
