"""The host's side of choosing tokens: settings, stop rules, grammars and drafts."""
