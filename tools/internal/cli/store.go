package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/storelib/engine"
)

func (a *app) storeCommand() *cobra.Command {
	return noun("store", "Back up, restore and inspect brokers' data",
		a.storeBackupCommand(), a.storeRestoreCommand(), a.storeVerifyCommand(), a.storeDumpCommand())
}

func explainStore(dir string, err error) error {
	if errors.Is(err, engine.ErrLocked) {
		return fmt.Errorf("%w; a data directory can be read only while the broker is stopped", err)
	}
	if errors.Is(err, engine.ErrNotFound) {
		if _, missing := os.Stat(filepath.Join(dir, shapeFile)); missing == nil {
			return fmt.Errorf("%s has a directory for each broker; name one, such as %s", dir, filepath.Join(dir, "a-n1"))
		}
		return fmt.Errorf("%s is not a broker's data directory; name the one in its dir setting", dir)
	}
	return err
}
