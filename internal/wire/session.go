package wire

import "google.golang.org/protobuf/proto"

// IsSignOfLife reports whether a session's message is empty. One of a later release also has no body here, but is not.
func IsSignOfLife(message proto.Message) bool { return proto.Size(message) == 0 }
