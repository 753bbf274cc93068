import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/** Bounds the sends that have no result yet, and keeps a failure. */
class Window {
    private final int size;
    private final Semaphore room;
    private volatile Throwable failure;

    Window(int size) {
        this.size = size;
        room = new Semaphore(size);
    }

    void enter() throws Exception {
        take(1);
    }

    /** Ends a send. The failure is null if it was acknowledged. */
    void leave(Throwable failure) {
        if (failure != null) {
            this.failure = failure;
        }
        room.release();
    }

    public void drain() throws Exception {
        take(size);
    }

    private void take(int places) throws Exception {
        if (!room.tryAcquire(places, 2 * Client.PATIENCE_MS, TimeUnit.MILLISECONDS)) {
            throw new TimeoutException("sends have no result");
        }
        if (failure != null) {
            throw new Exception(failure);
        }
    }
}
