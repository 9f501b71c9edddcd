package cli

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func addLogLevelFlag(flags *pflag.FlagSet, level *slog.Level) {
	flags.Var(single(level, "level", parseLevel), "log-level", "debug, info, warn or error (default: info)")
}

func parseLevel(text string) (level slog.Level, err error) {
	if level.UnmarshalText([]byte(strings.Replace(strings.ToLower(text), "warning", "warn", 1))) != nil {
		return 0, errors.New("not a log level: use debug, info, warn or error")
	}
	return level, nil
}

func newLogger(cmd *cobra.Command, level slog.Leveler) *slog.Logger {
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
}
