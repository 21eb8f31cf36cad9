# Turns JSON schemas into token masks.
