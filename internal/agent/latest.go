package agent

// latest passes values from one goroutine to another that needs only the newest.
type latest[T any] chan T

func newLatest[T any]() latest[T] { return make(chan T, 1) }

func (l latest[T]) put(value T) {
	l.drop()
	l <- value
}

func (l latest[T]) drop() {
	select {
	case <-l:
	default:
	}
}
