import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Proxy;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;

/** Reads each file with DJL, prints what it found, and writes it again as FILE.djl. Needs no engine. */
public class Recode {
    public static void main(String[] files) throws Exception {
        NDManager manager = stub(NDManager.class, (self, method, args) -> switch (method.getName()) {
            case "allocateDirect" -> ByteBuffer.allocate((int) args[0]).order(ByteOrder.nativeOrder());
            case "create" -> args[0] instanceof String[]
                    ? array(args[0], (Shape) args[args.length - 1], DataType.STRING)
                    : array(args[0], (Shape) args[1], (DataType) args[2]);
            default -> throw new UnsupportedOperationException(method.toString());
        });
        for (String file : files) {
            NDList list = NDList.decode(manager, Files.readAllBytes(Path.of(file)));
            for (NDArray array : list) {
                System.out.println(array.getName() + " " + array.getDataType() + " " + array.getShape());
            }
            Files.write(Path.of(file + ".djl"), list.encode());
        }
    }

    static NDArray array(Object data, Shape shape, DataType type) {
        String[] name = {null};
        return stub(NDArray.class, (self, method, args) -> switch (method.getName()) {
            case "setName" -> name[0] = (String) args[0];
            case "getName" -> name[0];
            case "getShape" -> shape;
            case "getDataType" -> type;
            case "getSparseFormat" -> SparseFormat.DENSE;
            case "toStringArray" -> data;
            case "toByteBuffer" -> ((ByteBuffer) data).slice().order(((ByteBuffer) data).order());
            default -> throw new UnsupportedOperationException(method.toString());
        });
    }

    static <T> T stub(Class<T> type, InvocationHandler handler) {
        return type.cast(Proxy.newProxyInstance(type.getClassLoader(), new Class<?>[] {type}, handler));
    }
}
