executable('resolve', 'resolve.c', dependencies: hub_dep) # For test_hub.py.
