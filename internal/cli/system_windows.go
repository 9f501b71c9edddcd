package cli

import (
	"context"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/service"
)

// These are where Kubernetes' own scripts have containerd look.
const (
	defaultCNIConfDir = `C:\etc\cni\net.d`
	defaultCNIBinDir  = `C:\opt\cni\bin`
)

// No file is read unasked, as the service keeps its settings on its command line.
const hostConfig, hostConfigHelp = "", ""

func systemCommands(g *globals, environ []string) []*cobra.Command {
	return []*cobra.Command{newServiceCommand(g, environ)}
}

// runAsService runs the command line under the service manager, if that is who started the process.
func runAsService(ctx context.Context) (status int, isService bool) {
	if !service.IsManaged() {
		return 0, false
	}
	s := service.Agent
	if slices.Contains(os.Args, service.KubeProxy.Command) {
		s = service.KubeProxy
	}
	log := &serviceLog{service: s}
	status, err := s.Run(ctx, func(ctx context.Context) int {
		return runCommand(ctx, func(root *cobra.Command) {
			log.dataDir = root.Flag("data-dir").Value.String
			root.SetOut(log)
			root.SetErr(log)
		})
	})
	if err != nil {
		s.Complain(oneLine(err))
		return 1, true
	}
	return status, true
}

// serviceLog opens at its first line, by when the flags have said where.
type serviceLog struct {
	service service.Service
	dataDir func() string
	open    sync.Once
	file    io.Writer
}

func (l *serviceLog) Write(line []byte) (int, error) {
	l.open.Do(func() {
		var err error
		if l.file, err = l.service.OpenLog(l.dataDir()); err != nil {
			l.file = io.Discard
			l.service.Complain(oneLine(err))
		}
	})
	return l.file.Write(line)
}
