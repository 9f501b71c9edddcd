package cli

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/model"
)

const (
	// A kubelet waits for the first look that finds twill ready. Later ones only keep a line of text fresh.
	startingLook = 100 * time.Millisecond
	runningLook  = 10 * time.Second
	// misconfigured is EX_CONFIG, after which the units do not start twill again.
	misconfigured = 78
)

func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notify ignores failure, which systemd reports itself, as a timeout.
func notify(lines ...string) { _, _ = daemon.SdNotify(false, strings.Join(lines, "\n")) }

// keepSystemdTold runs until ctx ends. Ready is what "twill probe ready" means by it.
func keepSystemdTold(ctx context.Context, d admin.Daemon) {
	var told string
	for wait := startingLook; ; {
		if status, err := d.Status(ctx); err == nil {
			news := "STATUS=" + model.Printable(statusLine(status))
			if status.Ready {
				news, wait = news+"\n"+daemon.SdNotifyReady, runningLook
			}
			if news != told {
				notify(news)
				told = news
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

// statusLine is for "systemctl status", which every user may read. oneLine leaves out tokens.
func statusLine(s admin.Status) string {
	err := s.Unready()
	if err == nil {
		err = errors.New(strings.Join(append([]string{"ready"}, s.Problems...), "; "))
	}
	return oneLine(err)
}

// tellSystemd returns a function to call once the daemon has ended. A daemon that only
// starts again must not say that it stops, as systemd would then kill it. Hence signalled.
func tellSystemd(signalled context.Context, d admin.Daemon) (done func()) {
	if !underSystemd() {
		return func() {}
	}
	ctx, cancel := context.WithCancel(signalled)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		keepSystemdTold(ctx, d)
		if signalled.Err() != nil {
			notify(daemon.SdNotifyStopping, "STATUS=stopping")
		}
	}()
	return func() { cancel(); <-ended }
}

// A settingsError is a mistake in the variables or the config file.
type settingsError struct{ error }

func (e settingsError) Unwrap() error { return e.error }

// failureStatus tells systemd why a command has failed, and whether another try is of any use.
func failureStatus(err error) int {
	if !underSystemd() {
		return 1
	}
	notify("STATUS=" + model.Printable(oneLine(err)))
	if errors.As(err, new(settingsError)) || errors.As(err, new(agent.AccessError)) {
		return misconfigured
	}
	return 1
}
