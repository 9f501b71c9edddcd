package agent

// nativeHost has none to give. Prepare fails before it would be used, as it cannot list the links.
func nativeHost(*Agent) host { return nil }
